"""Finding a job's fastest lossy settings, by a sweep over some of its rows and two scorers."""
