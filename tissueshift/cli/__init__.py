"""The command line: it reads files, calls a job and writes files.

A command imports its job only once its files are read, so that a refusal does not wait for torch.
"""
