from finetune_client.cli import main

main(prog_name="finetune")
