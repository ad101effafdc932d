"""The Compose file, without a container engine: Compose reads it, and its commands run as local processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml

from loopwright_runtime import signing
from loopwright_runtime.artifact import Artifact
from loopwright_store import Store
from tests.client.support import LOOPWRIGHT, MATMUL, ROOT, code_blocks
from tests.fleet.daemons import free_port, until
from tests.postgres import Server, programs

PASSWORD = r'p@ss:w/rd #%41 $HOME "ü" \n?&='
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
SETUP, _, BACKUP, RESTORE, _ = code_blocks("docs/deployment.md", "sh")


def compose_config(folder, dot_env):
    program = shutil.which("docker-compose") or pytest.skip("docker-compose is not installed")
    (folder / ".env").write_text(dot_env)
    options = ["--env-file", folder / ".env", "--profile", "gpu", "--profile", "admin"]
    command = [program, "--file", ROOT / "docker-compose.yml", *options, "config"]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"], "HOME": folder})


@pytest.fixture
def services(tmp_path):
    config = compose_config(tmp_path, f"POSTGRES_PASSWORD='{PASSWORD}'\n")
    assert (config.returncode, config.stderr) == (0, "")
    return yaml.safe_load(config.stdout.replace("$$", "$"))["services"]


@pytest.mark.parametrize("dot_env", ["", "POSTGRES_PASSWORD=\n"])
def test_there_is_no_default_password(tmp_path, dot_env):
    config = compose_config(tmp_path, dot_env)
    assert config.returncode != 0
    assert "put a password in .env" in config.stderr


def test_only_the_api_is_published_and_it_never_sees_the_private_key(services):
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert "127.0.0.1" in str(services["api"]["ports"])
    assert {name for name, service in services.items() if "/keys" in str(service)} == {"worker", "gpu-worker", "admin"}
    assert services["gpu-worker"]["profiles"] == ["gpu"]
    for shared in ("environment", "volumes", "healthcheck"):
        assert services["gpu-worker"][shared] == services["worker"][shared]


def test_each_image_is_not_root_has_a_health_check_and_gets_all_of_the_wheel(services):
    stages = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))
    assert {service["build"]["target"] for service in services.values() if "build" in service} == {"cpu", "gpu"}
    for target, service in (("cpu", "api"), ("gpu", "gpu-worker")):
        assert "\nUSER 10001\n" in stages[target]
        assert "\nHEALTHCHECK " in stages[target]
        assert json.loads(re.search(r"^CMD (.*)", stages[target], re.MULTILINE)[1]) == services[service]["command"]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", project["project"]["readme"]}
    needed |= {*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == needed
    extras = {extra for names in re.findall(r"/source\[(.*?)\]", DOCKERFILE) for extra in names.split(",")}
    assert extras == {"postgres", "cuda"} <= project["project"]["optional-dependencies"].keys()


class Host:
    """Runs a service's commands with its environment. Its addresses become loopback ones, and its folders a test's."""

    def __init__(self, services, daemons, server):
        self.services, self.daemons, self.port = services, daemons, free_port()
        self._local = {"postgres:5432": f"127.0.0.1:{server.port}", "5432": str(server.port)}
        self._local |= {"0.0.0.0": "127.0.0.1", "8470": str(self.port)}
        for folder in ("/keys", "/locks", "/tmp"):
            self._local[folder] = f"{daemons.folder}{folder}"
            Path(self._local[folder]).mkdir()
        self._programs = {"loopwright": LOOPWRIGHT, "python": [sys.executable], "sh": ["sh"]}
        # Inside its container, these would reach the server on a socket, with no password.
        self._server = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGPASSWORD": server.password}

    def start(self, service):
        return self.daemons.run(self._command(self.services[service]["command"]), **self._environment(service))

    def run(self, service, command=None, check=True, **options):
        command = self._command(command or self.services[service]["command"])
        environment = self.daemons.environment | self._environment(service)
        done = subprocess.run(command, env=environment, cwd=self.daemons.folder, capture_output=True, **options)
        assert not (check and done.returncode), done.stderr
        return done

    def is_healthy(self, service, command=None):
        command = command or self.services[service]["healthcheck"]["test"][1:]
        return self.run(service, command, check=False).returncode == 0

    def _command(self, words):
        program = self._programs.get(words[0]) or [programs() / words[0]]
        return [*program, *map(self._localized, words[1:])]

    def _environment(self, service):
        given = {name: self._localized(value) for name, value in self.services[service]["environment"].items()}
        return given | self._server if service == "postgres" else given

    def _localized(self, text):
        return re.sub("|".join(map(re.escape, self._local)), lambda found: self._local[found[0]], text)


def documented(block, prefix):
    return [shlex.split(re.split("[<>]", line)[0]) for line in re.findall(f"^{prefix} (.*)", block, re.MULTILINE)]


def test_its_commands_and_the_documented_steps_make_a_working_service_that_can_be_restored(services, daemons):
    settings = services["postgres"]["environment"]
    assert settings["POSTGRES_PASSWORD"] == PASSWORD
    with Server(settings["POSTGRES_PASSWORD"]) as server:
        server.execute(f"CREATE DATABASE {settings['POSTGRES_DB']}")
        host = Host(services, daemons, server)
        assert host.is_healthy("postgres")
        host.run("migrate")
        steps = documented(SETUP, "docker compose run --rm admin")
        token, public_key = (host.run("admin", step).stdout.decode().strip() for step in steps)

        image_check = json.loads(re.findall(r"^HEALTHCHECK .*CMD (.*)", DOCKERFILE, re.MULTILINE)[-1])
        checks = [("api",), ("api", image_check), ("worker",)]
        assert not any(host.is_healthy(*check) for check in checks)
        running = [host.start("api"), host.start("worker")]
        running[0].wait_for("listening")
        running[1].wait_for("takes jobs")
        until(lambda: all(host.is_healthy(*check) for check in checks))

        request = {"source": MATMUL, "sizes": dict.fromkeys("MKN", 8), "target": "cpu", "wait_seconds": 60}
        with httpx.Client(base_url=f"http://127.0.0.1:{host.port}", timeout=90, trust_env=False) as http:
            assert http.post("/v1/kernels/resolve", json=request).status_code == 401
            http.headers["Authorization"] = f"Bearer {token}"
            found = http.post("/v1/kernels/resolve", json=request).json()
            data = http.get(f"/v1/artifacts/{found['artifact']}").content
        key = signing.key_of(Artifact.from_bytes(data).manifest)
        signing.verify(signing.read_public_keys([public_key]), found["signature"], found["artifact"], key)
        assert list((daemons.folder / "locks").iterdir())

        in_postgres = "docker compose exec -T postgres"
        dump = host.run("postgres", *documented(BACKUP, in_postgres)).stdout
        for daemon in running:
            daemon.stop()
        server.execute(f"DROP DATABASE {settings['POSTGRES_DB']} WITH (FORCE)")
        server.execute(f"CREATE DATABASE {settings['POSTGRES_DB']}")
        host.run("postgres", *documented(RESTORE, in_postgres), input=dump)
        host.run("migrate")
        with Store(server.url_of(settings["POSTGRES_DB"])) as store:
            assert store.artifacts.get(found["artifact"]) == data
    assert not daemons.logged("p@ss") + daemons.logged(token)
