"""What `import nodewise` costs, beside starting Python and importing torch."""

import statistics
import subprocess
import sys


def median_ms(statement, runs):
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(runs)
    )


torch = median_ms("import torch", 3)
for statement in "import nodewise", "from nodewise import once, ensure":
    ours = median_ms(statement, 9)
    print(f"{statement}: {ours:.1f} ms, {ours / torch:.4f}x import torch ({torch:.0f} ms)")
