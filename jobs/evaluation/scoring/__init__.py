"""Scoring a run's samples, keeping the scores with it, and summing them up."""
