"""The API that takes messages. It never imports `methods`."""
