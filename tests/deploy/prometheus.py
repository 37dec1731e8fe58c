"""A real Prometheus with the shipped rules, and the dashboard's queries as Grafana would send them."""

import contextlib
import json
import string
import subprocess
from pathlib import Path

import aiohttp

from tests.gateway.harness import free_port, until

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = DEPLOY / "grafana/dashboards/warmgate.json"
_VARIABLES = {"job": "warmgate", "upstream": ".+", "budget": ".+", "__range": "30m", "__rate_interval": "2s"}


def dashboard_queries(**variables):
    """By panel title and legend."""
    return {
        (panel["title"], target["legendFormat"]): substituted(target["expr"], **variables)
        for panel in json.loads(DASHBOARD.read_text())["panels"]
        for target in panel.get("targets", ())
    }


def substituted(expression, **variables):
    return string.Template(expression).substitute(_VARIABLES | variables)


class Prometheus:
    def __init__(self, session):
        self._session = session

    async def api(self, route, **parameters):
        async with self._session.get(f"/api/v1/{route}", params=parameters) as response:
            answer = await response.json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    async def values(self, query, **parameters):
        data = await self.api("query", query=query, **parameters)
        return [float(series["value"][1]) for series in data["result"]]

    async def history(self, query, start, end):
        data = await self.api("query_range", query=query, start=start, end=end, step=0.5)
        return [float(value) for series in data["result"] for _, value in series["values"]]

    async def scraped_since(self, moment, gateways):
        """Waits for a scrape of every gateway, and gives the time of the newest."""

        async def all_scraped():
            times = await self.values("timestamp(warmgate_open_files)")
            return len(times) == gateways and min(times) > moment and max(times)

        return await until(all_scraped, 90)

    async def is_ready(self):
        with contextlib.suppress(aiohttp.ClientError):
            async with self._session.get("/-/ready") as response:
                return response.ok
        return False


@contextlib.asynccontextmanager
async def run_prometheus(program, folder, ports):
    job = {"job_name": "warmgate", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "prometheus/alerts.yaml")],
        "scrape_configs": [job],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = subprocess.Popen([program, *flags, "--log.level=warn"], cwd=folder)
    try:
        async with aiohttp.ClientSession(f"http://{address}") as session:
            prometheus = Prometheus(session)
            await until(prometheus.is_ready, 90)
            yield prometheus
    finally:
        process.kill()
        process.wait()
