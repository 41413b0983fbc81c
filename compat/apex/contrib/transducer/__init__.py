from apex.contrib.transducer import _transducer_ref
from apex.contrib.transducer.transducer import TransducerJoint, TransducerLoss
