"""mendrun as a stand-in for the command: streams, terminals, options and exit codes."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from harness import MENDRUN, TWO_RANKS, free_port, wait_for

pytestmark = pytest.mark.cold


def test_output_and_input_pass_unchanged(trial):
    trial.write("job.py", r"""
        import os, sys
        os.write(1, b"\x1b[31m50%\r100%\xff\n" + sys.stdin.buffer.read())
        os.write(2, b"no newline")
    """)  # fmt: skip
    process = trial.start("exec python job.py", stdin=subprocess.PIPE)
    process.communicate(b"typed")
    summary = trial.finish(process, 0, [None])
    assert (trial.dir / "stdout").read_bytes() == b"\x1b[31m50%\r100%\xff\ntyped"
    assert trial.stderr == "no newline"
    assert summary["outcome"] == "succeeded" and summary["verified"] is False


def test_one_stream_for_both_keeps_the_order(trial):
    trial.write("job.py", "import os\nfor n in range(2000): os.write(1 + n % 2, b'%d\\n' % n)")
    trial.run("exec python job.py", stderr=subprocess.STDOUT)
    assert trial.stdout.split() == [str(n) for n in range(2000)]


def test_a_terminal_stays_one_and_ctrl_c_arrives_once(trial):
    trial.write("job.py", """
        import os, signal, sys, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("terminal", sys.stdout.isatty(), input(), flush=True)
        while not seen:
            time.sleep(0.05)
        time.sleep(0.5)
        print("interrupts", len(seen))
    """)  # fmt: skip
    ours, theirs = pty.openpty()
    in_terminal = ["setsid", "--ctty", "--wait", *MENDRUN]
    process = trial.start("exec python job.py", in_terminal, stdin=theirs, stdout=theirs)
    screen = bytearray()

    def shows(text):
        screen.extend(os.read(ours, 4096))
        return text in screen

    os.write(ours, b"hello\n")
    wait_for(lambda: shows(b"terminal True hello\r\n"))
    os.write(ours, b"\x03")
    wait_for(lambda: shows(b"interrupts 1"))
    assert trial.finish(process, 130)["outcome"] == "interrupted"


def test_the_job_sees_its_own_sitecustomize_and_path(trial):
    (trial.dir / "site").mkdir()
    trial.write("site/sitecustomize.py", "MARK = 'theirs'")
    trial.write("job.py", "import sys, sitecustomize\nprint(sitecustomize.MARK, sys.path)")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))}
    trial.start("job.py", ["python"], env).wait()
    plain = trial.stdout
    trial.run("exec python job.py", env=env)
    assert trial.stdout == plain and plain.startswith("theirs")


@pytest.mark.trains
@pytest.mark.long
def test_torchrun_gets_its_flags_but_no_restarts(trial):
    trial.write("job.py", """
        import os, sys
        print(os.environ["TORCHELASTIC_MAX_RESTARTS"], os.environ["MASTER_PORT"], sys.argv[1:])
    """)  # fmt: skip
    port = free_port()
    trial.run(f"--max_restarts=3 --master-port {port} --mend-set standby=false -m job a '' --b")
    assert trial.stdout == f"0 {port} ['a', '', '--b']\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--mend-polcy p.yaml job.py", "did you mean --mend-policy?"),
        ("--mend-policy missing.yaml job.py", "missing.yaml"),
        ("--mend-policy p.yaml job.py", "p.yaml:2"),
        ("--mend-set hang.timeout=5 job.py", "unit"),
        ("--mend-dir", "needs a value"),
        ("exec no-such-command job.py", "command not found"),
        ("exec", "needs a command"),
        ("--nproc_per_node 2", "no training script"),
        ("diagnos job.log", "did you mean diagnose?"),
    ],
)
def test_bad_input_exits_2_before_anything_is_launched(trial, arguments, complaint):
    trial.write("job.py", "open('launched', 'w')")
    trial.write("p.yaml", "restarts:\n  mxa: 3\n")
    trial.run(arguments, 2)
    assert complaint in trial.stderr and "Traceback" not in trial.stderr
    assert not trial.has("launched") and not trial.has("run")


def test_a_bug_in_the_script_gets_one_attempt(trial):
    trial.write("job.py", "settings = {}\nprint(settings['rate'])\n")
    summary = trial.run("exec python job.py", 93, ["user_error"])
    assert "KeyError: 'rate'" in summary["explanation"] and "job.py:2" in summary["explanation"]


@pytest.mark.trains
@pytest.mark.long
def test_a_bad_flag_under_torchrun_gets_one_attempt(trial):
    trial.write("job.py", "import argparse\nargparse.ArgumentParser().parse_args()")
    summary = trial.run(f"{TWO_RANKS} --max-restarts 3 job.py --stpes 3", 93, ["user_error"])
    assert "--stpes" in summary["explanation"]


def test_an_unknown_failure_gets_one_retry_and_keeps_its_exit_code(trial):
    trial.write("job.py", "import sys\nprint('the moon is wrong', file=sys.stderr)\nsys.exit(7)")
    summary = trial.run("exec python job.py", 7, ["unknown", "unknown"])
    assert "the moon is wrong" in str(summary["attempts"][0]["evidence"])


def test_the_budget_ends_a_run_with_94(trial):
    trial.write("job.py", "raise SystemExit('flaky')")
    rule = "'rules.again={when: {log: flaky}, try: [{restart: true, repeat: true}]}'"
    summary = trial.run(f"exec --mend-set {rule} --mend-set restarts.max=2 python job.py", 94)
    assert summary["outcome"] == "exhausted" and len(summary["attempts"]) == 3


def test_a_running_rule_acts_on_a_line_of_a_job_that_goes_on(trial):
    trial.write("job.py", """
        import os, time
        if "MIRROR" not in os.environ:
            print("storage is degraded", flush=True)
            time.sleep(600)
    """)  # fmt: skip
    rule = "'rules.slow={when: {at: running, log: is degraded}, try: [{env: {MIRROR: b}}]}'"
    summary = trial.run(f"exec --mend-set {rule} python job.py", 0, ["unknown", None])
    assert summary["attempts"][1]["changes"] == ["MIRROR unset -> b (passed, not proven)"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signalled_job_has_not_succeeded_whatever_its_exit_code(trial, number):
    trial.write("job.py", f"""
        import signal, sys, time
        def save(*_):
            time.sleep(0.5)
            open("saved", "w").close()
            sys.exit(0)
        signal.signal({int(number)}, save)
        open("ready", "w").close()
        time.sleep(600)
    """)  # fmt: skip
    process = trial.start("exec python job.py")
    wait_for(lambda: trial.has("ready"))
    process.send_signal(number)
    assert trial.finish(process, 128 + number)["outcome"] == "interrupted"
    assert trial.has("saved")


DAEMONS = """
    import os, signal, subprocess, sys, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not os.fork():
        os.setsid()
        subprocess.Popen(["sleep", "600"])
        os._exit(0)
    os.wait()
    open("ready", "w").close()
    time.sleep(float(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_mendrun_and_nothing_else_is_touched(trial, number):
    trial.write("job.py", DAEMONS)
    with subprocess.Popen(["sleep", "600"]) as bystander:
        process = trial.start("exec --mend-set signals.grace=200ms python job.py 600")
        wait_for(lambda: trial.has("ready"))
        assert "sleep" in [each.name() for each in trial.survivors()]
        process.send_signal(number)
        process.wait()
        trial.check_clean()
        assert bystander.poll() is None
        bystander.kill()


def test_a_closed_stdout_does_not_kill_the_job(trial):
    trial.write("job.py", "for n in range(200_000): print(n)\nopen('done', 'w')")
    process = trial.start("exec python job.py", stdout=subprocess.PIPE)
    process.stdout.close()
    trial.finish(process, 0, [None])
    assert trial.has("done")


def test_an_unread_stdout_neither_stops_the_job_nor_loses_output(trial):
    trial.write("job.py", "for n in range(500_000): print(n)\nopen('done', 'w')")
    process = trial.start("exec python job.py", stdout=subprocess.PIPE)
    wait_for(lambda: trial.has("done"))
    assert len(process.stdout.read().split()) == 500_000
    trial.finish(process, 0, [None])


def test_a_run_folder_that_cannot_be_written_does_not_stop_the_job(trial):
    trial.write("job.py", "print('trained')")
    trial.run("exec --mend-dir /proc/nowhere python job.py", env={"TMPDIR": str(trial.dir)})
    assert trial.stdout == "trained\n" and "cannot be written" in trial.stderr


def test_a_full_disk_does_not_stop_the_job(trial):
    trial.write("job.py", "print('x' * 100_000)")
    process = trial.start(
        "exec python job.py", ["prlimit", "--fsize=64", *MENDRUN], stdout=-1, stderr=-1
    )
    out, err = process.communicate()
    assert process.returncode == 0 and len(out) == 100_001 and b"is incomplete" in err


def test_the_log_is_rotated_at_its_limit(trial):
    trial.write("job.py", "for n in range(300_000): print(n)")
    trial.run("exec --mend-set logs.max_size=600KiB python job.py")
    logs = list((trial.dir / "run/attempt-1").glob("output*.log"))
    assert sum(log.stat().st_size for log in logs) <= 600 * 1024
    assert (trial.dir / "run/attempt-1/output.log").read_text().endswith("299999\n")


def test_after_a_bug_of_its_own_mendrun_only_relays_and_waits(trial):
    trial.write("broken.py", """
        from mendrun.cli.main import main
        from mendrun.monitor.hangs import HangDetector
        HangDetector.on_tick = lambda *_: 1 / 0
        raise SystemExit(main())
    """)  # fmt: skip
    trial.write("job.py", "import time\ntime.sleep(1)\nprint('trained')")
    assert trial.start("exec python job.py", [sys.executable, "broken.py"]).wait() == 0
    assert trial.stdout == "trained\n" and "ZeroDivisionError" in trial.stderr
    assert trial.read("run/summary.json")["verified"] is False


def test_without_the_probe_logged_nans_are_caught(trial):
    trial.write("job.py", """
        import time
        for step in range(1000):
            print(f"step {step} loss {'nan' if step > 5 else 0.5}", flush=True)
            time.sleep(0.05)
    """)  # fmt: skip
    trial.write("train.sh", "python -S job.py")
    summary = trial.run("exec bash train.sh", 93, ["nonfinite"])
    assert "PYTHONPATH=mine:$PYTHONPATH" in trial.stderr and summary["verified"] is False
