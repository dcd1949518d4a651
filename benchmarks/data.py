"""Time and memory to the first shuffled step of a large Parquet file.

    python benchmarks/data.py [--rows 1791700]

The file is generated in the shape of dapo-math-17k (17,917 problems, repeated), as one row group.
Writing and reading each get a process of their own, so the peak memory is the reader's alone.
"""

import argparse
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
import uuid
from pathlib import Path

PROBLEMS = 17_917
ROWS_A_STEP = 512


def write(path: Path, size: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(3000)]
    problems = pa.Table.from_pylist(
        [
            {
                "data_source": "math_dapo",
                "prompt": [{"role": "user", "content": " ".join(rng.choices(words, k=90))}],
                "ability": "MATH",
                "reward_model": {"ground_truth": str(index), "style": "rule"},
                "extra_info": {"index": str(uuid.UUID(int=rng.getrandbits(128)))},
            }
            for index in range(PROBLEMS)
        ]
    )
    table = pa.concat_tables([problems] * (size // PROBLEMS + 1)).slice(0, size)
    pq.write_table(table, path, row_group_size=size)


def read(path: Path) -> None:
    started, cpu_started = time.perf_counter(), time.process_time()
    from agentsdk.data import draw_order, load_rows

    rows = load_rows(path)
    assert rows.fingerprint and "answer" in rows.fields_by_agent()[None]

    def step(number: int) -> float:
        before = time.perf_counter()
        draws = range(number * ROWS_A_STEP, (number + 1) * ROWS_A_STEP)
        places = [draw_order(draw, len(rows), 0)[1] for draw in draws]
        assert [row["answer"] for row in rows.take(places)] == [str(p % PROBLEMS) for p in places]
        return time.perf_counter() - before

    step(0)
    wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    later = statistics.median(step(number) for number in range(1, 6))
    print(f"{len(rows):,} rows in {path.stat().st_size / 1e6:.0f} MB, {ROWS_A_STEP} rows a step")
    print(f"first step   {wall:.1f} s ({cpu:.1f} s of processor time)")
    print(f"later steps  {later:.2f} s (median of 5)")
    print(f"peak memory  {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100 * PROBLEMS)
    size = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        for job, arguments in (write, (path, size)), (read, (path,)):
            process = multiprocessing.get_context("spawn").Process(target=job, args=arguments)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
