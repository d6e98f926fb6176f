# In[1]:
import transformers as hf
from datasets import load_dataset

tokenizer = hf.AutoTokenizer.from_pretrained("tiny-llama")
model = hf.AutoModelForCausalLM.from_pretrained("tiny-llama")

# In[2]:
texts = load_dataset("csv", data_files="requests.csv", cache_dir="cache")["train"]
texts = texts.map(lambda row: tokenizer(row["text"]), remove_columns=texts.column_names)

# In[3]:
hf.Trainer(
    model=model,
    args=hf.TrainingArguments(output_dir="outputs", max_steps=10, learning_rate=1e-3, report_to=[]),
    train_dataset=texts,
    data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()

# In[4]:
model.save_pretrained("final")
print(
    tokenizer.decode(
        model.generate(**tokenizer("lights on", return_tensors="pt").to(model.device), max_new_tokens=2)[0]
    )
)
