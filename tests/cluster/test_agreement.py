"""How the leader makes one answer of the nodes' reports, and what a node accepts of it."""

import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from mendrun.checkpoints.save_list import SaveList
from mendrun.cli.launch import job_of
from mendrun.cluster.checkpoints import (
    Candidate,
    CheckpointProposal,
    Objection,
    Piece,
    merge_proposals,
)
from mendrun.cluster.messages import merge_results
from mendrun.cluster.rendezvous import rendezvous_of
from mendrun.cluster.wire import checked, plain
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.errors import UsageError
from mendrun.job.launchers import parse_launch
from mendrun.policy.ladders import Choice
from mendrun.policy.load import load_policy
from mendrun.record.folder import open_run_folder
from mendrun.recovery.decide import is_known
from mendrun.recovery.types import AttemptResult
from mendrun.supervisor.outcome.proposals import job_folders, outside_job
from mendrun.supervisor.outcome.resume_point import note_output_folders

POLICY = load_policy()


def account(cause, at, echo=False, **fields):
    return AttemptResult(Diagnosis(cause, "", echo=echo), failed_at=at, **fields)


def save(step, **fields):
    return Candidate(step, (Piece(f"out/ckpt_{step}", "", True, True),), **fields)


@pytest.mark.parametrize(
    ("origin", "others"),
    [
        (account("gpu_oom", 9), [account("network", 1, echo=True), AttemptResult()]),
        (account("crash", 9), [account("unknown", 1), account("preempted", 2)]),
        (account("user_error", 1), [account("crash", 2)]),
        (account("nonfinite", 9, first_bad_step=4), [account("nonfinite", 1, first_bad_step=5)]),
        (account("gpu_hardware", 9), [account("device_assert", 1)]),
    ],
)
def test_the_origin_beats_the_bystanders_in_any_order(origin, others):
    for accounts in itertools.permutations([replace(origin, node="origin"), *others]):
        assert merge_results(list(accounts)).node == "origin"


def test_a_nan_began_on_the_node_that_had_it_first_even_if_that_one_was_halted():
    alarmed = replace(account("nonfinite", 1), first_bad_step=13)
    halted = account(
        "network", 2, True, first_bad_step=12, node="halted", bad_steps=alarmed.diagnosis
    )
    merged = merge_results([alarmed, halted])
    assert (merged.node, merged.diagnosis.cause) == ("halted", "nonfinite")
    assert merge_results([account("gpu_oom", 3), halted]).diagnosis.cause == "gpu_oom"


def test_trouble_on_any_node_counts_and_success_takes_all():
    merged = merge_results(
        [AttemptResult(trouble_since=30, verified=True), AttemptResult(trouble_since=12)]
    )
    assert (merged.trouble_since, merged.verified, merged.diagnosis) == (12, False, None)


def test_the_echo_of_a_deliberate_stop_is_no_failure():
    stop = AttemptResult(regroup=True)
    assert merge_results([stop, account("network", 1, echo=True)]).diagnosis is None
    assert merge_results([stop, account("gpu_oom", 1)]).diagnosis.cause == "gpu_oom"


def test_an_account_survives_the_wire():
    text = "bad name \udcff"
    sent = AttemptResult(
        Diagnosis("crash", text, details=frozenset({"a"})), patterns=frozenset({"p"})
    )
    assert checked(AttemptResult, plain(sent)) == sent
    assert checked(AttemptResult, {"diagnosis": {"cause": "rm -rf", "explanation": ""}}) is None


def test_a_node_that_never_saves_takes_the_writer_s_checkpoint():
    offers = [
        CheckpointProposal(save(10, written=False)),
        CheckpointProposal(save(20, holder=1), wrote=(10, 20)),
        CheckpointProposal(),
    ]
    assert merge_proposals(offers).best == save(20, holder=1)


def test_a_share_that_is_bad_on_one_node_is_vetoed():
    torn = Objection(20, "cut short")
    offers = [CheckpointProposal(save(20, finished=True)), CheckpointProposal(save(10), (torn,))]
    assert merge_proposals(offers) == CheckpointProposal(veto=torn)


@pytest.mark.parametrize("everyone", [True, False])
def test_a_save_that_one_writer_never_got_to_is_vetoed(everyone):
    offers = [
        CheckpointProposal(save(20), wrote=(10, 20)),
        CheckpointProposal(save(10), wrote=(10,), everyone=everyone),
    ]
    veto = merge_proposals(offers).veto
    assert (veto.step, veto.is_bad) == (20, everyone)


def test_shards_on_local_disks_add_up_and_are_not_condemned_for_a_lost_node():
    first = CheckpointProposal(save(20, finished=True, lacks="rank1", files=("model", "rank0")))
    second = CheckpointProposal(save(20, finished=True, lacks="model", files=("rank1",)))
    assert merge_proposals([first, second]).best.step == 20
    assert merge_proposals([first]).veto == Objection(20, "no node has rank1", is_bad=False)


def training(arguments=""):
    return job_of(parse_launch(f"torchrun train.py {arguments}".split(), {}), POLICY)


@pytest.mark.parametrize(
    ("path", "accepted"),
    [
        ("out/ckpt_20.pt", True),
        ("/scratch/job/checkpoint-20", True),
        ("/scratch/other/checkpoint-20", False),
        ("/scratch/job/../other/x", False),
        ("../x", False),
        ("out/\0", False),
        (".", False),
    ],
)
def test_a_path_from_the_store_must_lie_in_the_job_s_folders(tmp_path, monkeypatch, path, accepted):
    monkeypatch.chdir(tmp_path)
    job = training("--output_dir /scratch/job")
    checkpoints = SimpleNamespace(layout=SimpleNamespace(output_folders=set()), saves=SaveList())
    note_output_folders(job, checkpoints)
    folders = job_folders(job, checkpoints)
    assert (outside_job(Candidate(20, (Piece(path),)), folders, "node 1") is None) == accepted


def test_only_rungs_of_a_node_s_own_policy_are_taken():
    assert is_known(POLICY, Choice("fp16-overflow", 0))
    unknown = [("fp16-overflow", 9), ("fp16-overflow", -2), ("other", -1), ("prefer-bf16", 0)]
    assert not any(is_known(POLICY, Choice(*choice)) for choice in unknown)


def rendezvous(command, env=(), **settings):
    launch = parse_launch(command.split(), dict(env))
    found = rendezvous_of(launch, POLICY.cluster.model_copy(update=settings))
    return found and (found.address, found.fewest, found.most, found.leads)


def test_where_the_nodes_meet(tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_text("a slots=2\nb slots=2\n")
    static, deepspeed = "--nnodes 2 --master_addr a", f"deepspeed -H {hostfile} --master_addr a"
    pet = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "a", "PET_MASTER_PORT": "80"}
    c10d = "--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a"
    accelerate = "accelerate launch --num_machines 2 --machine_rank 0 --main_process_ip a"
    assert rendezvous(f"torchrun {static} t.py") == ("a:29501", 2, 2, True)
    assert rendezvous(f"torchrun {static} t.py", port=7) == ("a:7", 2, 2, True)
    assert rendezvous("torchrun t.py", pet) == ("a:81", 3, 3, False)
    assert rendezvous(f"torchrun {c10d} t.py") == ("a:29401", 1, 4, None)
    assert rendezvous(f"torchrun {c10d} --rdzv-conf is_host=0 t.py") == ("a:29401", 1, 4, False)
    assert rendezvous(f"{deepspeed} --no_ssh --node_rank 1 t.py") == ("a:29501", 2, 2, False)
    assert rendezvous(f"{accelerate} t.py") == ("a:29501", 2, 2, True)
    assert rendezvous("bash train.sh", nodes=2, host="a") == ("a:29501", 2, 2, None)
    for alone in ("torchrun --standalone t.py", "torchrun --master_port 1 t.py", "bash train.sh"):
        assert rendezvous(alone) is None
    with pytest.raises(UsageError, match=r"cluster\.host"):
        rendezvous("bash train.sh", nodes=2)


@pytest.mark.parametrize("names", [("0", "1"), ("host-a", "host-b")])
def test_nodes_that_share_a_run_folder_find_their_own_state_in_any_order(tmp_path, names):
    def open_all(order):
        folders = {name: open_run_folder(tmp_path, "job", name)[0] for name in order}
        for folder in folders.values():
            folder.summary.write_text('{"job": "job", "resumable": true}')
            folder.lock.close()
        return {name: folder.path.relative_to(tmp_path) for name, folder in folders.items()}

    first = open_all(names)
    assert list(first.values()) == [Path("."), Path("node-1")]
    assert open_all(reversed(names)) == first
