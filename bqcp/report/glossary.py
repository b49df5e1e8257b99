"""What the page's words mean, and what each of its tables shows."""

_TERMS = {
    "set": (
        "The values or classes that are predicted for a row. Its size is the width of an interval, the "
        "volume of a box, or the number of classes. Smaller is more useful."
    ),
    "coverage": "The share of rows whose set holds the true value.",
    "slice": (
        "A part of the rows whose coverage is watched. Slices are yours, or else they were found on the "
        "tuning rows. They may overlap."
    ),
    "tuning rows": "The rows that were used to fit the model and to choose the knobs.",
    "calibration rows": "The rows that were set aside from all of that, and that fix the threshold.",
    "score": "A measure of how far a value lies from what the model predicted.",
    "threshold": "A set holds every value whose score is at most this, so a higher one gives larger sets.",
    "knob": "A setting of the model or of the score that the search may change. Untuned sets use defaults.",
    "trial": "One setting of the knobs, tried on a part of the tuning rows. It is also called an evaluation.",
}
# These are listed only where the report uses the word.
_RARER_TERMS = {
    "true coverage": (
        "The share of all future rows that these sets will cover. It depends on which rows happened to "
        "calibrate, so it is given as a range."
    ),
    "loss": "What a set costs when it is wrong, as you defined it. Its mean is also called the risk.",
    "posterior": "The parameter values that a Bayesian model finds plausible. A draw is one of them.",
    "tail": "The share of simulated values that a trial's sets leave out. It stands for the threshold.",
    "solves": "Runs of your simulator, each for one row and one draw of its parameters.",
    "emulator": (
        "A cheap stand-in for the simulator, fitted to a few solves. A poor one makes sets larger, and never "
        "harms the guarantee."
    ),
    "fidelity": "How much of a full fit a trial was given.",
    "interval score": "The size of a set, plus a penalty if it misses. Lower is better.",
    "stream": "Predicts rows in time order, and corrects its threshold as their true values come in.",
}
CAPTIONS = {
    "By slice": (
        "The worst comes first. The range shows how far chance alone could move a figure from this many "
        "rows. A slice has no guarantee of its own: only by= (--by on the command line) gives one to a group."
    ),
    "By class": (
        "The share of a class's rows whose set holds that class, with the worst first. A class has the "
        'guarantee only with by="class".'
    ),
    "By group": "Each of these has a threshold of its own.",
    "By set size": "The guarantee says nothing about the sets of one size.",
    "Which knobs mattered": "Each knob's share in how much the size varied over the search.",
    "Trials": "A trial is judged on tuning rows, often only a part of them, so the lowest may be lucky.",
}


def glossary(text: str) -> dict[str, str]:
    """The terms for a report that holds this text."""
    return _TERMS | {term: meaning for term, meaning in _RARER_TERMS.items() if term in text}
