"""Every use of what is private in torch and ExecuTorch. Look here first when upgrading either."""
