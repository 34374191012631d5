"""What happens to finished runs: scoring, the report page and exports."""
