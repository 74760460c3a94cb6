"""Products with weight matrices, which the linear ops, the router and the experts all lower to."""
