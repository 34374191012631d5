"""Commands, and the planning, reading, working and storing behind them."""
