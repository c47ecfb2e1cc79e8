from finetune_operator.shell.main import main

main()
