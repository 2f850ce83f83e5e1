"""steering_job.py FOLDER: edits that two processes make alike, unlike, and alone."""

import datetime
import warnings

import torch
import torch.distributed as dist

import lrsched
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
dist.init_process_group("gloo")
rank, store = dist.get_rank(), dist.group.WORLD.get_group_store()
optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
rule = lrsched.Plateau(factor=0.5, patience=0)
scheduler = lrsched.to_torch(lrsched.constant(1), optimizer, plateau=rule)
results = {}


def attempt(name, edit, ranks=(0, 1)):
    dist.barrier()
    store.set_timeout(datetime.timedelta(seconds=60 if len(ranks) == 2 else 0.5))
    try:
        if rank in ranks:
            edit()
        results[name] = scheduler.next_rate()
    except lrsched.ScheduleError as error:
        results[name] = [str(error), scheduler.next_rate()]


attempt("alike", lambda: scheduler.rescale(0.5))
attempt("unlike", lambda: scheduler.rescale(0.5 + rank))
attempt("other methods", lambda: scheduler.cooldown(4) if rank else scheduler.report(1))
attempt("rescale alone", lambda: scheduler.rescale(0.1), [0])
attempt("report alone", lambda: scheduler.report(1), [0])
attempt("cooldown alone", lambda: scheduler.cooldown(4), [1])
# The means are 2 and 2.5, although rank 0's own metric improves.
attempt("mean", lambda: [scheduler.report(x[rank]) for x in ((3, 1), (1, 4))])
attempt("on its own", lambda: scheduler.rescale(0.5, sync=False), [1])
results["keys"] = store.check(["lrsched/0/calls"])
report(results)
