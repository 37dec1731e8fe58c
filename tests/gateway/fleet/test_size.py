import json

import pytest

from tests.gateway.harness import warmgate

NODE = "--gpus 8 --kv-tokens 159277 --kv-gb 10.42 --host-free-gb 396"


def size(arguments):
    return warmgate("size", *f"{NODE} {arguments}".split())


def test_ratio_four_fits_this_node_and_five_does_not():
    four = json.loads(size("--ratio 4 --json").stdout)
    assert (four["host_tokens"], round(four["host_gb"]), round(four["host_gb_left"])) == (637_108, 333, 63)
    assert four["fits"]
    assert four["flags"] == (
        "--enable-hierarchical-cache --hicache-ratio 4"
        " --hicache-write-policy write_through --hicache-io-backend kernel"
    )
    assert four["reload_seconds"] == pytest.approx(10.42 / 25)
    tier = next(option for option in four["options"] if option["name"] == "host tier")
    assert (tier["concurrent_tokens"], tier["cached_tokens"]) == (159_277, 637_108)
    assert not json.loads(size("--ratio 5 --json").stdout)["fits"]


def test_with_no_ratio_it_takes_the_largest_safe_one():
    shown = size("").stdout
    assert "--hicache-ratio 4.6 --hicache-write-policy" in shown
    assert "not concurrent tokens" in shown
    assert not json.loads(size("--ratio 4.7 --json").stdout)["fits"]


@pytest.mark.parametrize("flag", ["--gpus 0", "--kv-gb nan", "--ratio -1", "--mem-fraction 1.5"])
def test_a_bad_figure_names_its_flag(flag):
    result = size(flag)
    assert result.returncode == 2
    assert flag.split()[0] in result.stderr
