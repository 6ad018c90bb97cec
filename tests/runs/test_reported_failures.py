"""Failures around a job, such as servers, caches, limits and loaders: each ladder on a real job."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytestmark = [pytest.mark.trains, pytest.mark.long]

JOB = "exec python train.py"


@pytest.fixture
def server():
    """Answers each request with the next status in its list, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def ask_at_step_13(trial, server):
    trial.env["no_proxy"] = "127.0.0.1"
    request = f"urllib.request.urlopen('http://127.0.0.1:{server.server_port}/reward')"
    trial.script(top="import urllib.request", before=f"if step == 13: {request}")


def test_a_server_that_fails_for_a_moment_is_waited_for(trial, server):
    server.statuses = [503]
    ask_at_step_13(trial, server)
    summary = trial.run(JOB, 0, ["remote_service", None])
    assert summary["attempts"][1]["first_step"] == 13 and trial.events("wait")


def test_a_server_that_refuses_the_job_is_not_asked_again(trial, server):
    server.statuses = [401, 401]
    ask_at_step_13(trial, server)
    trial.run(JOB, 93, ["user_error"])
    assert server.statuses == [401]


def test_a_job_that_lost_the_race_for_a_cache_goes_on_from_the_winners_file(trial):
    before = """
        kernel = Path("home/.triton/cache/0a1b/norm.ttir")
        if step == 13 and not kernel.exists():
            kernel.parent.mkdir(parents=True)
            draft = kernel.with_suffix(".tmp")
            draft.touch()
            os.replace(draft, kernel)  # another rank, whose draft has the same name
            os.replace(draft, kernel)
    """
    trial.script(before=before)
    summary = trial.run(JOB, 0, ["cache_race", None])
    assert summary["attempts"][0]["steps_lost"] == 0


def test_nccl_variables_are_tried_in_turn(trial):
    before = """
        if step == 13 and not os.environ.get("NCCL_P2P_DISABLE"):
            raise RuntimeError(
                "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\\nLast error:\\n"
                "Cuda failure 217 'peer access is not supported between these two devices'"
            )
    """
    trial.script(before=before, end='result["nccl"] = [k for k in os.environ if "NCCL_" in k]')
    trial.run(JOB, 0, ["gpu_p2p", "gpu_p2p", None])
    assert {"NCCL_CUMEM_HOST_ENABLE", "NCCL_P2P_DISABLE"} <= set(trial.result["nccl"])
    assert "NCCL_SHM_DISABLE" not in trial.result["nccl"]


def test_batches_that_use_up_the_open_files_are_loaded_without_workers(trial):
    setup = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        batches, kept = iter(torch.utils.data.DataLoader(torch.zeros(300, 1), num_workers=1)), []
    """
    trial.script(setup=setup, before="kept += [next(batches) for _ in range(8)]")
    trial.run(JOB, 0, ["resource_limit", None])
    assert trial.result["step"] == 30


def test_a_loader_whose_workers_are_stuck_goes_on_without_them(trial):
    setup = """
        class Stuck(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield from range(12)
                if torch.utils.data.get_worker_info():
                    threading.Event().wait()
                yield from range(100)

        options = {"num_workers": 1, "timeout": 5, "persistent_workers": True}
        batches = iter(torch.utils.data.DataLoader(Stuck(), **options))
    """
    trial.script(top="import threading", setup=setup, before="next(batches)")
    trial.run(JOB, 0, ["loader_failure", None])
    assert trial.result["step"] == 30
