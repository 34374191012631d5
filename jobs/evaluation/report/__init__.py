"""The static page that shows runs side by side."""
