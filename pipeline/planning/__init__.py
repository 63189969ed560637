"""Which source row goes where, worked out with integers and without reading the rows."""
