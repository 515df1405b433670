"""Runs the scheduler's steps on the device, and owns all that lives there."""
