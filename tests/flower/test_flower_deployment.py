"""A real deployment on loopback: a SuperLink, two SuperNodes, and `flwr run`.

Flower's simulation runtime is not used, because the Ray under it asks cloud metadata addresses
which cloud it is on, even with its usage statistics off.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

pytest.importorskip("flwr")

HOST = "127.0.0.1"
PROJECT = """
[project]
name = "deployed"
version = "1.0.0"
description = "A test"
license = "Apache-2.0"
dependencies = []
[tool.flwr.app]
publisher = "gradwire"
[tool.flwr.app.components]
serverapp = "deployed_app:server"
clientapp = "deployed_app:client"
[tool.flwr.app.config]
report = '{report}'
"""


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Deployment(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = folder, []
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        direct = {name: v for name, v in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment = direct | {"PATH": path, "FLWR_HOME": str(folder / "home")}
        (folder / "home").mkdir()

    def help(self, command):
        return subprocess.check_output([command, "--help"], env=self.environment, text=True)

    def start(self, *command):
        log = self.enter_context(open(self.folder / f"{len(self.processes)}.log", "w"))  # noqa: SIM115
        process = subprocess.Popen(
            [*map(str, command)],
            env=self.environment,
            cwd=self.folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        self.processes.append(process)
        self.callback(self._stop, process)

    @staticmethod
    def _stop(process):
        # Flower's own shutdown ends the helpers that it started outside this process group.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def wait_for(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or any(one.poll() for one in self.processes):
                logs = sorted(self.folder.glob("*.log"))
                pytest.fail("\n\n".join(log.read_text()[-3000:] for log in logs))
            time.sleep(0.1)


def start_link(deployment, app):
    """Gives the port for nodes, and whether this Flower serves HTTP, as those after gRPC do."""
    fleet, control, runtime = free_ports(3)
    if over_http := "--port" in deployment.help("flower-superlink"):
        control = fleet
        options = ["--host", HOST, "--port", fleet, "--disable-runtime-dependency-installation"]
        settings, table = deployment.folder / "home/config.toml", "superlink"
    else:
        ports = {"fleet": fleet, "control": control, "serverappio": runtime}
        options = [f"--{api}-api-address={HOST}:{port}" for api, port in ports.items()]
        settings, table = app / "pyproject.toml", "tool.flwr.federations"
    with open(settings, "a") as file:
        file.write(f'[{table}]\ndefault = "test"\n')
        file.write(f'[{table}.test]\naddress = "{HOST}:{control}"\ninsecure = true\n')
    deployment.start("flower-superlink", "--insecure", *options)
    deployment.wait_for(lambda: listens(control) and listens(fleet), 60)
    return fleet, over_http


@pytest.mark.skipif(os.name != "posix", reason="ends its processes by group")
def test_feedback_downlink_and_a_damaged_reply_across_real_processes(tmp_path):
    app, report = tmp_path / "app", tmp_path / "report.json"
    app.mkdir()
    shutil.copy(Path(__file__).with_name("deployed_app.py"), app)
    (app / "pyproject.toml").write_text(PROJECT.format(report=report))
    with Deployment(tmp_path) as deployment:
        fleet, over_http = start_link(deployment, app)
        for share, port in enumerate(free_ports(2)):
            own = [f"--clientappio-api-address={HOST}:{port}"]
            deployment.start(
                *("flower-supernode", "--insecure", f"--superlink={HOST}:{fleet}"),
                *(["--host", HOST, "--port", port] if over_http else own),
                f"--node-config=partition-id={share}",
            )
        deployment.start("flwr", "run", app)
        deployment.wait_for(lambda: report.exists() and report.stat().st_size, 200)
    found = json.loads(report.read_text())
    # The first round sends the 3s. The second sends the 2s, as 4s, only if feedback survived.
    assert found["w"] == [3, 4]
    assert found["bn.running_var"] == [0.25, 1]
    assert [len(reasons) for reasons in found["dropped"]] == [0, 1]
    assert "ends before" in found["dropped"][1][0]
