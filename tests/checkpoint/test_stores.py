"""Odd URLs, stores that differ from Amazon's, and disks that fail for a moment."""

import errno
import os
import traceback

import fsspec
import pytest
from checkpoint.toys import Toy
from click.testing import CliRunner

import nodewise as nw
from nodewise._checkpoint.storage import credentials, disk
from nodewise._checkpoint.storage.remote import locate
from nodewise._cli import main


def test_a_doubled_slash_works_and_so_does_a_store_without_conditional_writes(jobs, s3, tmp_path):
    url, env = s3.url, s3.env
    s3.to_conditions = 501, "NotImplemented"

    def job(rank):
        os.environ.update(env)
        Toy(tmp_path / "a", mirror=url.removesuffix("run") + "/run").save(1)
        locate(url, "mirror").put("taken", b"1", new=True)
        with pytest.raises(FileExistsError):
            locate(url, "mirror").put("taken", b"2", new=True)
        return Toy(tmp_path / "b", mirror=url).resume()

    assert jobs.values(job, 1) == [1] and s3.keys()[0].startswith("run/")


def test_a_misspelt_bucket_is_an_error_and_a_lost_race_is_no_outage(jobs, s3, tmp_path):
    url, env = s3.url, s3.env
    s3.to_conditions = 412, "PreconditionFailed"

    def job(rank):
        os.environ.update(env)
        with pytest.raises(nw.NodewiseError, match="bucket of s3://misspelt/run does not exist"):
            Toy(tmp_path, mirror="s3://misspelt/run").resume()
        with pytest.raises(FileExistsError):
            locate(url, "mirror").put(".owner-1", b"", new=True)
        return Toy(tmp_path, mirror=url).resume()

    assert jobs.values(job, 1) == [0]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:pa/ss@w?rd@host:22/run", "sftp://host:22/run"),
        ("https://token@host/run?sig=abc", "https://host/run"),
        ("sftp://host:22/run@2", "sftp://host:22/run@2"),
        ("s3://bucket/lr@0.1", "s3://bucket/lr@0.1"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert credentials.shown(url) == shown


class Talkative(fsspec.AbstractFileSystem):
    """Quotes all that it was given in its errors."""

    protocol = "talkative"

    def ls(self, path, **options):
        if "empty" in path:
            return []
        raise RuntimeError(f"refused {path!r} with {self.storage_options}")


def test_no_error_holds_a_password_or_a_token(tmp_path, monkeypatch):
    fsspec.register_implementation("talkative", Talkative, clobber=True)
    monkeypatch.setitem(fsspec.config.conf, "talkative", {"client": {"token": "SECRET-1"}})
    rest = "://me:SECRET-2@host/run?sig=SECRET-3"
    uses = [
        lambda: Toy(tmp_path, mirror=f"talkative{rest}").resume(),
        lambda: Toy(tmp_path, mirror=f"unknown{rest}"),
        lambda: Toy(tmp_path, mirror=f"s3{rest}"),
        lambda: Toy(f"talkative{rest}"),
        lambda: nw.Checkpoints.read(f"talkative{rest}"),
    ]
    for use in uses:
        with pytest.raises(nw.NodewiseError, match="host/run") as caught:
            use()
        assert "SECRET-" not in "".join(traceback.format_exception(caught.value))
        assert "SECRET-" not in str(caught.value.__context__)
    error = CliRunner().invoke(main, ["status", "talkative://me:SECRET-2@host/empty"]).output
    assert "talkative://host/empty holds neither" in error


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_one_passing_error_of_the_disk_does_not_send_resume_back(tmp_path, monkeypatch, said, number):
    Toy(tmp_path).save(100, 200)
    failing, open_listed = {"manifest.json", "main.safetensors"}, disk.open_listed

    def flaky(path, patience=0):
        if "step-200" in str(path) and path.name in failing:
            failing.remove(path.name)
            raise OSError(number, os.strerror(number))
        return open_listed(path, patience)

    monkeypatch.setattr(disk, "open_listed", flaky)
    assert Toy(tmp_path).resume() == 200 and not failing and not said()
