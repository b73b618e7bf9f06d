"""Conditions: their encoding, their moments, and how two samples are paired under them."""
