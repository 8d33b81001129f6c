"""Problems, references and assertions that the tests share."""
