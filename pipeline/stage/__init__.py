"""The protocol that every stage and source is written on."""
