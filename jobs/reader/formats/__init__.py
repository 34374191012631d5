"""One `Table` per input format. `locate.open_table` chooses among them."""
