"""Recognising a user's code and lazy arrays by what they are made of."""
