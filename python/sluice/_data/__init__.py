"""The parts of Sluice that need Python's libraries: tokenizers, chat templates, tables and the hub.

The trainer runs them as commands. None of them runs a model's code or unpickles anything.
"""
