from apex.RNN.models import GRU, LSTM, ReLU, Tanh, mLSTM
