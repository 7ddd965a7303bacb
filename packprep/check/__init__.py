"""Does this model keep packed documents apart?"""
