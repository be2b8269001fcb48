"""The doctor names the GPU or the node that is wrong or slow."""

import json
import os

import pytest
import torch
from pretend_device import ENVIRONMENT, FOLDER, LIST, PretendDevice

from nodewise._devices.protocol import RankDevice
from nodewise._doctor import gpu_checks, network, product
from nodewise._doctor.all_reduce import Pair
from nodewise._doctor.facts import Facts
from nodewise._doctor.product import Product


def found(findings):
    return [(finding.check, *finding.hosts) for finding in findings]


def node(number, gpu=None, **facts):
    return Facts(number, f"n{number}", node=number, device=RankDevice("cuda:0", gpu or str(number)), **facts)


@pytest.mark.parametrize(("count", "ranks"), [(8, 1), (8, 3), (8, 8), (2, 4), (1, 4)])
def test_every_gpu_is_checked_and_each_rank_checks_its_own(count, ranks):
    shares = [product.share_of_gpus(count, rank, ranks) for rank in range(ranks)]
    assert [share[0] for share in shares] == [rank % count for rank in range(ranks)]
    assert {index for share in shares for index in share} == set(range(count))
    assert sum(map(len, shares)) == max(count, ranks)


def test_one_wrong_number_and_an_error_are_found(monkeypatch):
    class Faulty(PretendDevice):
        def copy_in(self, tensor, device):
            copy = super().copy_in(tensor, device)
            if device == "pretend:1":
                copy.view(-1)[0] += 1
            if device == "pretend:2":
                self.fail("uncorrectable ECC error")
            return copy

    monkeypatch.setenv(LIST, "0,1,2,3")
    monkeypatch.setattr(product.accelerators, "gpu", Faulty)
    monkeypatch.setattr(product, "_LEAST_SECONDS", 0)
    before = torch.get_rng_state()
    good, wrong, broken = products = product.measure(0, 1, patience=60)
    assert good.problem is None and good.seconds > 0 and torch.equal(before, torch.get_rng_state())
    assert wrong.problem == "gave wrong numbers" and "ECC" in broken.problem
    assert found(gpu_checks.of_products([node(0, products=products)])) == [("gpu-wrong", "n0")] * 2


@pytest.mark.parametrize(
    ("gpus", "slow"),
    [
        ([("a", "H100", 0.01), ("b", "H100", 0.02)], ["n1"]),
        ([("a", "H100", 0.01), ("b", "H100", 0.012), ("c", "H100", 0.005)], []),
        ([("a", "H100", 0.01), ("b", "V100", 0.05)], []),
        ([("a", "H100", 0.01), ("b", "H100", 0.02), ("b", "H100", 0.02)], []),
    ],
)
def test_a_gpu_is_slow_only_beside_its_own_model_and_with_one_rank(gpus, slow):
    ranks = [
        node(number, gpu, products=[Product("cuda:0", model, seconds)])
        for number, (gpu, model, seconds) in enumerate(gpus)
    ]
    assert found(gpu_checks.of_products(ranks)) == [("gpu-slow", host) for host in slow]


@pytest.mark.parametrize("count", [3, 4, 5, 16])
def test_the_node_in_two_bad_pairs_is_named(count):
    ranks = [node(number) for number in range(count)]
    ring = [(number, (number + 1) % count) for number in range(count)]

    def judge(slow=(), wrong=()):
        pairs = [
            Pair(both, 2, 0.5 if set(both) & set(slow) else 0.1, bool(set(both) & set(wrong)))
            for both in ring
        ]
        return found(gpu_checks.of_pairs(ranks, pairs))

    for number in range(count):
        assert judge(slow=[number]) == [("link-slow", f"n{number}")]
        assert judge(wrong=[number]) == [("link-wrong", f"n{number}")]
    assert judge() == judge(slow=range(count), wrong=range(count)) == []


def test_locked_memory_and_sockets_matter_only_between_nodes_with_rdma():
    poor = {"lockable_memory": 65536, "network": "Socket"}
    fast = node(1, rdma_devices=["mlx5_0"], network="IB")
    with_rdma = node(0, rdma_devices=["mlx5_0"], **poor)
    assert found(gpu_checks.of_fabric([with_rdma, fast])) == [("locked-memory", "n0"), ("sockets", "n0")]
    assert (
        found(gpu_checks.of_fabric([with_rdma])) == found(gpu_checks.of_fabric([node(0, **poor), fast])) == []
    )


def test_only_adapters_with_a_port_up_count(tmp_path):
    for name, state in ("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n"):
        port = tmp_path / f"sys/class/infiniband/{name}/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(state)
    assert network.rdma_devices(tmp_path) == ["mlx5_0"]


def test_nccls_network_is_read_from_its_log_and_its_warnings_are_passed_on(monkeypatch, capfd):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "WARN"})
    with network.nccl_log() as taken:
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
            log.write(
                "a:1:1 [0] NCCL INFO Using network AWS Libfabric\na:1:1 [0] net.cc:9 NCCL WARN no route\n"
            )
        os.write(1, b"NCCL version 2.21.5\n")
        assert taken() == "AWS Libfabric"
    out, err = capfd.readouterr()
    assert not out and "no route" in err and "Using network" not in err

    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "info"})
    with network.nccl_log() as taken:
        assert taken() is None and os.environ == {"NCCL_DEBUG": "info"}


FAULTY = """
    import os, time
    from pretend_device import PretendDevice

    class Faulty(PretendDevice):
        def synchronize(self):
            if os.environ["NODEWISE_HOST"] == "sim2":
                time.sleep(0.05)
            super().synchronize()

        def select(self, device):
            import torch.distributed as dist

            right = getattr(dist.all_reduce, "right", dist.all_reduce)

            def all_reduce(tensor, *arguments, **options):
                if os.environ["NODEWISE_HOST"] == "sim1" and tensor.numel() > 1:
                    tensor[-1] += 1
                    time.sleep(0.4)
                right(tensor, *arguments, **options)

            all_reduce.right = right
            dist.all_reduce = all_reduce
            return super().select(device)

    DEVICE = Faulty()
"""


def test_a_slow_gpu_and_a_node_that_spoils_all_reduces_are_named(shell):
    shell.write("faulty.py", FAULTY)
    env = dict.fromkeys(ENVIRONMENT, "faulty:DEVICE") | {
        "PYTHONPATH": f"{shell.folder}:{FOLDER}",
        LIST: "0,1,2",
    }
    env["NODEWISE_CONNECT_TIMEOUT"] = "120"
    out = shell.run("nodewise run --simulate-nodes 3 -m nodewise doctor --json", status=1, env=env).out
    report = json.loads(out[out.index("{") :])
    assert {(finding["check"], *finding["hosts"]) for finding in report["findings"]} == {
        ("gpu-slow", "sim2"),
        ("link-wrong", "sim1"),
        ("link-slow", "sim1"),
    }
