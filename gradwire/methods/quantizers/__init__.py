"""Stages that round values."""
