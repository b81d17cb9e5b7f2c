"""Real Ray clusters, each started by its test, on loopback."""

import contextlib
import ipaddress
import json
import os
import secrets
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
import pytest

pytestmark = pytest.mark.skipif(not find_spec("ray") or sys.platform != "linux", reason="needs Ray, and Linux's titles")
LINES = 600


@pytest.fixture
def environment():
    """With a token of its own, Ray writes none to the home folder."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {"RAY_AUTH_TOKEN": secrets.token_hex()}


@pytest.fixture
def arguments(model, tmp_path):
    lines = [json.dumps({"id": index, "prompt": f"Hello é\u2028{index % 7}"}).encode() for index in range(LINES)]
    lines[5] = b'{"prompt": "\xff"}'
    (tmp_path / "prompts.jsonl").write_bytes(b"\n".join(lines))
    return ["batch", model.source, str(tmp_path / "prompts.jsonl")]


def is_busy(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "Map(Worker)" in (title := "".join(process.cmdline())) and ".submit" in title


def hold_a_busy_worker(driver):
    """Stops a worker in the middle of a block, without which the job cannot end."""
    while driver.poll() is None:
        for worker in filter(is_busy, psutil.Process(driver.pid).children(recursive=True)):
            worker.suspend()
            while worker.status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)
            if is_busy(worker):
                return worker
            worker.resume()
    pytest.fail("the job ended before a worker was seen at work")


def survey(driver):
    """The command lines of a job's processes, and the addresses at both ends of their sockets."""
    titles, hosts = [], set()
    for process in [parent := psutil.Process(driver.pid), *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            titles.append(" ".join(process.cmdline()))
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    return titles, {ipaddress.ip_address(host.removeprefix("::ffff:")) for host in hosts}


def test_a_local_cluster_gives_the_same_bytes_though_a_worker_is_killed(run, arguments, environment, tmp_path):
    arguments += ["--max-tokens", "40", "--temperature", "1", "--batch", "2"]
    here, there = tmp_path / "here", tmp_path / "there"
    assert "1 of 600 lines failed" in run(*arguments, "-o", here)[0]
    command = [sys.executable, "-m", "lanewise", *arguments, "-o", there, "--ray", "--workers", "2"]
    with (tmp_path / "errors").open("w") as errors, subprocess.Popen(command, env=environment, stderr=errors) as driver:
        try:
            while driver.poll() is None and not (there.exists() and there.stat().st_size):
                time.sleep(0.01)
            worker = hold_a_busy_worker(driver)
            try:
                while sum("MapWorker(" in title for title in survey(driver)[0]) < 2 and driver.poll() is None:
                    time.sleep(0.1)
                (titles, hosts), done = survey(driver), there.read_bytes().count(b"\n")
            finally:
                worker.kill()
            driver.wait(300)
        finally:
            driver.terminate()
    assert 0 < done < LINES
    assert there.read_bytes() == here.read_bytes()
    assert hosts and all(host.is_loopback for host in hosts)
    assert not any("dashboard.py" in title for title in titles)
    reported = (tmp_path / "errors").read_text()
    assert driver.returncode == 1 and "line 6: it is not UTF-8" in reported and "1 of 600 lines failed" in reported


def test_a_cluster_at_an_address_resumes_what_this_process_began(run, arguments, environment, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    run(*arguments, "--score", "-o", here)
    there.write_bytes(here.read_bytes()[:5000])
    code = (
        "import subprocess, sys, ray\n"
        "from lanewise.integrations.batch.cluster import LOCAL, connected\n"
        "with connected(LOCAL, 2):\n"
        "    subprocess.run([sys.executable, '-m', 'lanewise', *sys.argv[1:], ray.get_runtime_context().gcs_address])"
    )
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # the driver that joins keeps to loopback too
    command = [sys.executable, "-c", code, *arguments, "--score", "-o", there, "--ray"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    assert there.read_bytes() == here.read_bytes()


def test_a_worker_that_lacks_memory_keeps_the_records_before(monkeypatch):
    from lanewise.integrations.batch import on_ray

    class Job:
        def answer(self, lines):
            yield b"first\n"
            raise MemoryError("line 2")

    monkeypatch.setattr(on_ray.ray, "get", lambda job: job)
    assert on_ray.Worker(Job())({"lines": "[]"}) == {"records": "first\n", "shortage": "line 2"}


def test_cpus_are_shared_out():
    from lanewise.integrations.batch.on_ray import share_out

    assert share_out([8, 8, 8], None, None) == (3, 8)
    assert share_out([8, 8], 3, None) == (3, 4)
    assert share_out([8, 4], None, 2) == (6, 2)
    with pytest.raises(ValueError, match="room for 2 workers of 1 threads, not for 3"):
        share_out([2], 3, None)
    with pytest.raises(ValueError, match="no CPUs"):
        share_out([], None, None)
