"""A real Slurm with three nodes, all on this machine's loopback address."""

import getpass
import re
import socket
import subprocess

from schedulers.support import free_ports, kill_tree, plain_environment, wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=20
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/linear
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} CPUs=4
PartitionName=spares Nodes=n1,n2,n3
PartitionName=requeues Nodes=n1,n2 Default=YES
PartitionName=cancels Nodes=n1,n2 PreemptMode=CANCEL GraceTime=60
PartitionName=cancels-at-once Nodes=n1,n2 PreemptMode=CANCEL
PartitionName=urgent Nodes=n1,n2 PriorityTier=10 PreemptMode=OFF
"""


class ClusterSettings:
    def __init__(self, folder):
        self.folder, self.daemons = folder, []
        self.env = plain_environment()
        self.env |= {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def start(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        config = CONFIG.format(
            folder=folder, host=host, user=getpass.getuser(), ports=free_ports(4)
        )
        (folder / "slurm.conf").write_text(config)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.spawn("munged", "--foreground", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists, "munged", 10)
        self.spawn("slurmctld", "-D")
        for node in ("n1", "n2", "n3"):
            (folder / node).mkdir()
            self.spawn("slurmd", "-D", "-N", node)
        wait_for(lambda: set(self.run("sinfo", "-ho", "%t").split()) == {"idle"}, "idle nodes", 30)

    def spawn(self, *command):
        with (self.folder / "daemons.log").open("ab") as log:
            self.daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def stop(self):
        for daemon in reversed(self.daemons):
            kill_tree(daemon)

    def run(self, *command, cwd=None):
        done = subprocess.run(command, env=self.env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, folder, *arguments):
        return self.run("sbatch", "--parsable", *arguments, cwd=folder).strip()

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_until(self, job, *states):
        """The job's fields, once it is in one of the states."""
        wait_for(lambda: self.show(job)["JobState"] in states, " or ".join(states))
        return self.show(job)

    def cancel_all(self):
        self.run("scancel", f"--user={getpass.getuser()}")
        wait_for(lambda: not self.run("squeue", "-h"), "an empty queue")
