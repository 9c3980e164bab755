"""The intermediate representation that passes work on: a graph of calls, and lazy constants."""
