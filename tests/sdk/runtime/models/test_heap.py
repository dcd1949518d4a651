import platform
import subprocess
import sys

import pytest

PROGRAM = """
import psutil
from agentsdk.runtime.models.devices import HOST

def resident():
    return psutil.Process().memory_info().rss // 2**20

HOST.tune_allocator()
before = resident()
blocks = [b"x" * 2**22 for _ in range(50)]
del blocks
kept = resident() - before
HOST.free_cache()
print(kept, resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_host_keeps_freed_memory_until_it_is_asked_to_hand_it_back():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=100)
    kept, left = map(int, output.split())
    assert kept > 190
    assert left < 10
