"""From a command line to what workers do. Each step adds to the one before:

Point    one combination of a command line's values     points.py
Job      its settings, resolved and checked              job.py
Draft    with its input opened and its directory named   drafts.py
Verdict  compared with the run that is there, if any     resume.py
Plan     with that run begun or brought up to date       opening.py
"""
