"""Stages that choose which values to send."""
