"""Changes what the job does, where no setting can be trusted to reach.

Most of these are remedies, which only the attempts that need them import. Three are in every
process: hiding mendrun's folders from listings, continuing a run in an experiment tracker, and
keeping torchrun from killing a worker that saves.
"""
