"""ScienceWorld's Scala simulator, in Java processes that are started, pooled and stopped here."""
