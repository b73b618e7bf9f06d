"""TransportRegressor: a mean, a scale, and a transport density of the residual."""
