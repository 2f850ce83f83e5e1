"""How `audit` explains a log.

One fault, such as a bad resume, makes every later row wrong, so a list of wrong rows would say
little. But after most faults the run still follows its schedule, only shifted, sped up or scaled.
So the log is split into segments that each follow one such variant, and each change of variant is
one finding.

Take a run that is resumed at update 40 without its scheduler's state, and logs every fifth rate:

>>> import lrsched
>>> from lrsched.analysis.faults import findings, segments, variants
>>> from lrsched.analysis.logs import Log
>>> plan = lrsched.warmup_cosine(peak=1, total=100, warmup=10)
>>> steps = range(0, 100, 5)
>>> log = Log(steps, [plan(k if k < 40 else k - 40) for k in steps])

A variant is one way to follow the schedule: with a shift, a speed and a scale. A matcher lays the
log beside the schedule and tests variants on it. The variant with no fault holds up to row 8, at
step 40:

>>> matcher = variants.Matcher(log, plan, first_step=0)
>>> matcher.follow(variants.ON_SCHEDULE, 0)[1]
8

There, `search` proposes other variants, the simplest first. `segments` takes the one that explains
the most rows, if they are enough to rule out chance. Here, a shift of -40 explains all the rest:

>>> parts = segments.split(matcher)
>>> [(part.start, part.stop, part.variant.shift) for part in parts]
[(0, 8, 0), (8, 20, -40)]

`findings` compares each variant with the one before. This shift puts position 0 at update 40, so it
is not just any jump:

>>> [(found.kind, found.step, found.amount) for found in findings.name_faults(matcher, parts)]
[('restart', 40, -40)]

Last, `window_means` checks whether the rows are means over several updates, which look like a lag.
"""
