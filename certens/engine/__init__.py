"""Running the models that were given, as fast as the machine allows, and checking that it is them."""
