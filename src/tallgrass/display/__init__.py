"""Tables and charts, described apart from the results that have them."""
