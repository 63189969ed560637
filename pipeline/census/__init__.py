"""Facts about each row, such as its length: measuring them, storing them, planning by them."""
