"""Network Dissection (Bau, Zhou, Khosla, Oliva and Torralba, 2017), and what COMO's splits do."""
