"""A model of any library, as one function of flat lists of arrays. `adapt.py` chooses the library's file."""
