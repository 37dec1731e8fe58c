"""`python -m loadgen.provider JSON` serves with any `Settings`. Replay starts its provider this way."""

import sys

import msgspec

from loadgen.provider.cli import serve
from loadgen.provider.settings import Settings

if __name__ == "__main__":
    serve(msgspec.json.decode(sys.argv[1], type=Settings))
