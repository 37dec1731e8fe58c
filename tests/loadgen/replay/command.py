"""Runs `loadgen` as a user would, while the test's own servers keep answering."""

import asyncio
import json
import sys
from subprocess import PIPE

LAUNCH = "from loadgen.cli import main; main()"


async def loadgen(*arguments, **options):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", LAUNCH, *map(str, arguments), stdout=PIPE, stderr=PIPE, **options
    )
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def report_of(*arguments, **options):
    code, out, err = await loadgen(*arguments, "--json", **options)
    assert code == 0, err
    return json.loads(out)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(seconds, *hash_ids, output=4):
    return {
        "timestamp": seconds * 1000,
        "input_length": 512 * len(hash_ids),
        "output_length": output,
        "hash_ids": hash_ids,
    }
