"""The composites and custom calls that a user asks for: by marks in the model, by op or by module class."""
