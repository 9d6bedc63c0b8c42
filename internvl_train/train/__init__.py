"""This package trains a config's stages. Each file of this list calls the one below it:

    job.py        trains each stage of the config in turn
    stage.py      sets up one stage, runs its loop and saves its model
    loop.py       takes the steps, and saves and validates between them
    step.py       turns one step's packs into one update
    objectives/   turn a model and a pack into a loss

Beside them, `engines/` sum the gradients and update the weights, `checkpoints/` save and restore that state, and
`guards/` watch over the run.
"""
