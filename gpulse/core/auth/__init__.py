"""Authentication and authorization: users, tokens, roles, single sign-on and the sign-in throttle."""
